"""What surrounds the loop: the launch, requests, checkpoints and reports."""
