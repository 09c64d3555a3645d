"""Text to dataset.

`preprocess` turns its arguments into jobs (`planning`, `job`). `run` hands a job's units to each `worker`,
which encodes them by one of the `recipes`. Finished units go into the `journal`, in a `workspace` from
which a later run can resume. At the end the `outputs` are published, and the caller gets a `summary`.
With `per_file`, each input has a job of its own, which one worker runs, and a place in the `mirror`.
"""
