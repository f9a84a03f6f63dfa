"""The `audit`, `status` and `inspect` commands, in three stages: `read`, then `checks`, then `render`.

Nothing here changes a folder, unpickles anything, or imports Ray or torch.
"""
