"""`make gpu-bench`, in bfloat16 and channels-last. The files run in the order of their names: whole networks first."""
