"""How ranks share the work: `layout` places them, and each other module is one kind of parallelism."""
