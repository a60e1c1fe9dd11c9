from pathlib import Path

import pytest

from docs.write_config_keys import PAGE, page
from orchestrator.cli.config_checks import checked_config

ROOT = Path(__file__).parents[2]


def test_the_page_of_keys_is_what_the_schema_says():
    """A key without a meaning cannot be written."""
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make docs`"
    assert "| `trainer.lr` | `1e-6` | AdamW's learning rate" in page()


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_config_is_valid_by_path_and_by_name(path):
    """As `paceline check` does it."""
    by_path = checked_config([str(path)], [], fetch_model=False, needs_model=False, for_slurm=True)
    assert by_path == checked_config([path.stem], [], fetch_model=False)
