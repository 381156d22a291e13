"""Sweeps: training a grid of runs, in this process or in others, and saving each result.

`experiment` reads the settings, and `grid` expands them into a `RunSpec` for each run. `launch`
loads the data, makes a `Job` of each run and chooses an executor. `preflight` checks the jobs, and
`driver` hands them to the executor and saves the results. Wherever a job runs, `job.perform`
trains it, and `scoring` scores it.
"""
