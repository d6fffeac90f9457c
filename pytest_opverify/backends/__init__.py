"""The backend protocol, and one module or package per framework."""
