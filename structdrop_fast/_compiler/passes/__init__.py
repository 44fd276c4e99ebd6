"""Each pass is a function from a graph to a graph. One that depends on the device asks a `Target`, and names none."""
