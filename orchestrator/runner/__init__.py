"""The processes that play groups.

runner.py takes a group from the daemon, group.py and attempt.py run the env's hooks, and their chats go
through client/, directly or by way of gateway/. stages/ then judges the group and computes its advantages.

process.py starts and watches such a process. For `paceline runner`, joining.py links it to the daemon.
"""
