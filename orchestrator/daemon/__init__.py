"""The daemon: the orchestrator's process, which decides what is played and keeps the record of it.

daemon.py           the main loop, which joins all the parts below
schedule/           the decisions, free of asyncio; staleness.py holds groups back so that none gets stale
planning.py         runs the planner on the ledger's thread, and writes the files that go with a plan
run_store.py        the open ledger and its thread
runner_pool.py      sends groups to the runners that have room
local_runners.py    starts the orchestrator's own runners, and replaces dead ones
joined_runners.py   admits the runners of other machines, and notices when they are gone
fleet/              finds workers, loads versions into them and checks those; dead workers get no traffic
sample_server.py    streams batches to the trainer
health.py           what the run waits for, and when it gives up
routes.py           HTTP, with metrics/ for Prometheus
trackers/           Weights & Biases and TensorBoard
serve.py            what `paceline serve` runs in place of the daemon

A dead worker, trainer or daemon is restarted by `orchestrator.supervisor`.
"""
