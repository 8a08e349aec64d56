"""Devices, hosts and process-wide settings."""
