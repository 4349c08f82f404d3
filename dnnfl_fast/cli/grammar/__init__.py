"""The commands' arguments, a module for each area. Nothing here may import torch."""
