"""`repair` and `gc`, the only commands that change a folder. Each makes a plan from an audit."""
