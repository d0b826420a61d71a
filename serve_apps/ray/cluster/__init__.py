"""What Roost needs only on a Ray cluster that it did not start itself."""
