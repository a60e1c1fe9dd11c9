"""OpenAI's and Anthropic's HTTP APIs over the renderer client."""

API_KEY_VARIABLE = "PACELINE_API_KEY"
