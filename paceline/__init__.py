from paceline.reply import Reply, ToolCall

__all__ = ["Reply", "ToolCall"]
