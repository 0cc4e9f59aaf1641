"""`vprof fix`: run the command where it can change nothing, and try edits against a reference run."""
