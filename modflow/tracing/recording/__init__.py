"""The parts that a `Tracer` is composed of. They turn what it sees into nodes and notes."""
