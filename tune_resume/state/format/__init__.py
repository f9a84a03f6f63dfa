"""The stored form of the state. No torch, no pickle."""
