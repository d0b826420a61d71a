"""The catalogue, the model store, probes, and the machines that decide what runs where."""
