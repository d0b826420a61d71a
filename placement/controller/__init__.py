"""The Ray actor that runs the scheduler, and the records that it keeps for the cluster."""
