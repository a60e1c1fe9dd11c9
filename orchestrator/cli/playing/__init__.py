"""The parts of `paceline play`, which plays one episode with a runner's parts in its own process."""
