"""What needs a kernel: the widget, the JupyterLab tab, and the command that starts the lab."""
