"""Record one real pass, rewrite its graph, lower it to prepared launches, and run those for each chunk of samples."""
