"""What a checkpoint is: manifest, commit, verification and a trial's history."""
