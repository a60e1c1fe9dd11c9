"""Replaces the groups that wait for training, if their env has changed since they were played.

Their rewards and advantages are those of the earlier code and settings. Each is dropped as `config_changed`,
and a new group takes its task.
"""

from collections.abc import Iterator, Mapping

from orchestrator.results.evals.definitions import Definition, Definitions, define_training
from orchestrator.results.evals.fingerprint import EnvFingerprint
from orchestrator.results.evals.reuse import announce
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.ledger import CHANGED, Ledger
from paceline._core.config.schema import Config
from paceline._core.runfolder.files import is_locked
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import newest_version


def review_waiting_groups(
    config: Config, folder: RunFolder, ledger: Ledger, fingerprints: Mapping[str, EnvFingerprint]
) -> None:
    """Drops the outdated groups and admits new ones. Call it before the sample stream opens."""
    # A trainer that has outlived its orchestrator may be in the middle of the batched groups.
    trainer_has_groups = is_locked(folder.lock("stream"))
    step = newest_version(folder)
    if not config.train.envs:
        return
    definitions, first_group = Definitions(folder, "train"), ledger.last_group_id() + 1
    present = {env: define_training(config, env, each, first_group) for env, each in fingerprints.items()}
    edited = [env for env in present if _code_differs(definitions.newest(env), present[env])]
    if step >= config.run.steps:
        announce(folder, [f"train.envs.{env} has changed (its code) since the last step." for env in edited])
        return
    definitions.adopt(present)

    waiting = ledger.open_groups("train") + ledger.groups_after_step(step)
    changes = {group.id: _changes(group, definitions, present) for group in waiting}
    stale = [group for group in waiting if changes[group.id]]
    kept = [group for group in stale if trainer_has_groups and group.step]
    outdated = [group for group in stale if not (trainer_has_groups and group.step)]

    notices = list(_notices(outdated, kept, changes, config))
    named = {group.env for group in stale}
    notices += [f"train.envs.{env} has changed (its code)." for env in edited if env not in named]
    if any(group.summary and not (changes[group.id] or definitions.is_known(group)) for group in waiting):
        notices.append(
            "An earlier release played the waiting groups, so a change of their env goes unnoticed."
        )
    announce(folder, notices)
    with ledger.transaction():
        _replace(config, ledger, outdated)


def _code_differs(earlier: Definition | None, present: Definition) -> bool:
    return earlier is not None and earlier.fingerprint.code != present.fingerprint.code


def _changes(group: Group, definitions: Definitions, present: Mapping[str, Definition]) -> list[str]:
    if group.env not in present:
        return ["removed"]
    earlier = definitions.of(group)
    return present[group.env].changes_from(earlier) if earlier else []


def _replace(config: Config, ledger: Ledger, outdated: list[Group]) -> None:
    if steps := [group.step for group in outdated if group.step]:
        ledger.reopen_after(min(steps) - 1)
    for group in sorted(outdated, key=lambda group: group.id):
        was_refilled = group.is_refilled
        group.step = group.place = None
        ledger.drop([group], CHANGED)
        if group.env in config.train.envs and not was_refilled:
            size = config.train.group_size_of(group.env)
            ledger.admit("train", group.env, group.draw, group.task_index, size, group.version)


def _notices(
    outdated: list[Group], kept: list[Group], changes: Mapping[int, list[str]], config: Config
) -> Iterator[str]:
    stale = outdated + kept
    for env in sorted({group.env for group in stale}):
        what = dict.fromkeys(change for group in stale if group.env == env for change in changes[group.id])
        verb = "playing again" if env in config.train.envs else "dropping"
        count = sum(group.env == env for group in outdated)
        text = f"train.envs.{env} has changed ({', '.join(what)}): {verb} {count} of its waiting groups."
        if with_trainer := sum(group.env == env for group in kept):
            text += (
                f" The running trainer may already have {with_trainer} more, which train as they are."
                " Restart it along with the orchestrator to avoid that."
            )
        yield text
