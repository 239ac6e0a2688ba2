"""Tasks for the pool's tests. They import no torch, so a run takes a fraction of a second."""

import os
import runpy


def call(work, context):
    """What the job's factory returns, as it is."""
    os.chdir(work.job.directory)
    return runpy.run_path(work.job.source)[work.job.function](**work.job.params)
