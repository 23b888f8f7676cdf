"""The reference kernels: every operation in plain torch. They define the arithmetic that tuned back ends follow.

Operations return new tensors and never branch on a value in Python that a back end would have to record.
A NaN or an infinity in a target's row stays in that row, and in those that attend to it, until `finite` sees it.
"""
