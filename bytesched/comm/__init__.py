"""Moves bytes: carries out the Core's decisions, and owns communicators and threads."""

from bytesched.comm.job import World, world
from bytesched.comm.transfer import Gather, Plan, Reduction, Transfer

__all__ = ["Gather", "Plan", "Reduction", "Transfer", "World", "world"]
