"""`make gpu`: build, test and time the package on a GPU, and keep all of it in one file.

__main__    the stages, their order and their limits
stages      running processes under a time limit
results     the file
claims      shares tests among pytest processes
machine     the card and the versions
worker      prepares jobs, waits for its turn, and times them
jobs        what is timed
"""
