"""The processes that play groups: user env code, the renderer client and the gateway."""
