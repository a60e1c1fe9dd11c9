"""Dockerfiles that write to /usr and /etc, and other forms of COPY and ADD, in real bubblewrap."""

import io
import tarfile
from pathlib import Path

import pytest

from paceline import FatalError
from paceline.envs.terminal import Terminal
from paceline.envs.terminal.sandboxes.system_folders import system_paths
from paceline.envs.terminal.tasks.dockerfile import read_dockerfile
from tests.paceline.envs.terminal.tasks import play_commands, write_task

pytestmark = pytest.mark.system


def task_with(folder, dockerfile, files=(), **options):
    files = {"Dockerfile": dockerfile, **dict(files)}
    return write_task(folder, {f"environment/{name}": text for name, text in files.items()}, **options)


async def test_a_build_changes_system_folders_for_its_own_sandbox_alone(tmp_path, bubblewrap):
    dockerfile = """FROM debian
COPY --chmod=755 tool /usr/local/bin/paceline-one
COPY --chmod=755 tool /bin/yes
COPY tool /usr/share/paceline-test/deep/
COPY rootfs/ /
ENV PLACE=/usr/sbin
RUN ln -s ../local/bin/paceline-one $PLACE/paceline-two
RUN mkdir -p /etc/ssl/certs && echo cert > /etc/ssl/certs/own.crt && echo "me:x:7:7::/:/bin/sh" >> /etc/passwd
COPY setup.sh /tmp/
RUN bash /tmp/setup.sh
"""
    files = {
        "tool": "#!/bin/sh\necho ran",
        "rootfs/usr/lib/paceline-test": "lib\n",
        "rootfs/etc/own": "etc\n",
    }
    files["setup.sh"] = "echo script > /lib/paceline-script"
    episode, (found, *writes) = await play_commands(
        task_with(tmp_path, dockerfile, files, test='[ "$(paceline-two)" = ran ]'),
        bubblewrap,
        "paceline-one; yes | head -2; ls /usr/share/paceline-test/deep; id -u me; "
        "cat /usr/lib/paceline-test /etc/own /etc/ssl/certs/own.crt /lib/paceline-script",
        "rm /usr/local/bin/paceline-one",
        "touch /bin/new",
        "touch /etc/ssl/certs/new",
        "echo >> /etc/passwd",
    )
    assert found.output.split() == ["ran", "ran", "tool", "7", "lib", "etc", "cert", "script"]
    assert all("Read-only" in result.output for result in writes) and episode.reward == 1
    assert not any(map(Path.exists, [Path("/usr/local/bin/paceline-one"), Path("/etc/ssl/certs/own.crt")]))


async def test_stages_hand_on_programs_and_the_agent_may_work_under_usr(tmp_path, bubblewrap, caplog):
    dockerfile = """FROM debian AS build
COPY --from=example/tools:1 /env /bin/
COPY --chmod=755 tool /usr/local/bin/paceline-one
WORKDIR /usr/src/paceline-test
RUN paceline-one > made && touch /usr/lib/paceline-left
RUN mountpoint /usr/src && mountpoint $(realpath /bin)
FROM debian
COPY --from=build /usr/local /usr/local
COPY --from=build /usr/bin/env /usr/bin/
COPY --from=build /usr/bin/basename /opt/name
WORKDIR /usr/src/paceline-test
COPY --from=build /usr/src/paceline-test/made .
"""
    episode, (found, write) = await play_commands(
        task_with(tmp_path, dockerfile, {"tool": "#!/bin/sh\necho ran"}),
        bubblewrap,
        "touch done; pwd; cat made; paceline-one; /opt/name a/b; ls /usr/lib/paceline-left 2>&-",
        "touch ../beside",
    )
    assert found.output.split() == ["/usr/src/paceline-test", "ran", "ran", "b"]
    assert "Read-only" in write.output and episode.reward == 1
    assert "skips programs copied from other images" in caplog.text


async def test_archives_are_unpacked_and_here_documents_written(tmp_path, bubblewrap):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("inner/file"))
    dockerfile = """FROM debian
ARG WORD=filled
WORKDIR /app
ADD data.bin not.tar unpacked/
COPY data.bin kept/
COPY <<END /etc/own/note
$WORD \\$WORD 'it' "is"
END
COPY --chmod=755 <<-'END' kept
\techo $((1 + 1))
END
"""
    task = task_with(tmp_path, dockerfile, {"data.bin": packed.getvalue(), "not.tar": "text"})
    _, (result,) = await play_commands(task, bubblewrap, "cat /etc/own/note; kept/END; find * -type f | sort")
    files = ["kept/END", "kept/data.bin", "unpacked/inner/file", "unpacked/not.tar"]
    assert result.output.splitlines() == ["filled $WORD 'it' \"is\"", "2", *files]


async def test_a_stage_that_removed_a_system_file_can_be_copied(tmp_path, bubblewrap):
    dockerfile = """FROM debian AS build
RUN rm /usr/bin/yes && touch /usr/bin/yet
FROM debian
COPY --from=build /usr/bin /app/whole
COPY --from=build /usr/bin/ye* /app/some/
"""
    _, (result,) = await play_commands(task_with(tmp_path, dockerfile), bubblewrap, "find * ! -type d | sort")
    assert result.output.split() == ["some/yet", "whole/yet"]


@pytest.mark.parametrize("workdir", ["/usr/local/sbin", "/usr/src/../local/sbin/", "/app/../etc"])
def test_the_agent_may_not_work_where_its_grader_finds_programs(tmp_path, workdir):
    task = task_with(tmp_path, "FROM debian", toml=f'workdir = "{workdir}"')
    with pytest.raises(FatalError, match="cannot be written"):
        Terminal(str(task), sandbox="bubblewrap")


def test_a_link_among_a_tasks_scripts_is_not_read_on_this_machine(tmp_path):
    (tmp_path / "private").write_text("/usr/share/private")
    task = task_with(tmp_path / "task", "FROM debian\nCOPY . /app\nRUN bash setup.sh")
    (task / "environment/setup.sh").symlink_to(tmp_path / "private")
    assert not any(system_paths(read_dockerfile(task / "environment/Dockerfile", {}).actions))
