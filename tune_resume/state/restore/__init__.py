"""From files to live objects: `pairing`, then a policy, then `plan`, then `build`."""
