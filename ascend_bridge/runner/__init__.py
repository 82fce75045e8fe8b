"""Training and inference in MindSpore. Each export has a copy, which runs in the cluster's environment.

`layout`, `shape`, `plan` and `folder` need no MindSpore, and the exporting side uses them too.
"""
