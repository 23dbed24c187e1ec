"""What people see: the layout, the data sent to the browser, and the widgets."""
