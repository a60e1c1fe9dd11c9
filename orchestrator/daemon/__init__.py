"""The asyncio shell around the planner: runners, workers, the trainer link and HTTP."""
