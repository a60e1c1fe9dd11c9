class RenderError(ValueError):
    """Messages that cannot be rendered, or a template or tokenizer that cannot be loaded."""
