"""`widelane bench --report`: checks and times the GPU paths, and writes a page to share.

`command` is the entry point. `schedule` lists the checks, `runner` runs them in child processes,
and `page` lays out their results. Only the children touch a GPU or import torch.
"""
