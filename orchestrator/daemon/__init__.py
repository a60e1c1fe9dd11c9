"""The orchestrator's process: a thin asyncio shell that carries out the planner's decisions."""
