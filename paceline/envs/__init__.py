"""Built-in environments, written against the public API alone."""

BUILT_IN = {
    "lookup": "paceline.envs.lookup:Lookup",
}
