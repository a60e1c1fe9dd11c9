"""Built-in environments, written against the public API alone."""

BUILT_IN = {
    "directory": "paceline.envs.directory:Directory",
    "lookup": "paceline.envs.lookup:Lookup",
}
