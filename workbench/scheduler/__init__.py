"""Deciding what fires next, by counters. It sees sizes and never a tensor. Start reading at `machine`."""
