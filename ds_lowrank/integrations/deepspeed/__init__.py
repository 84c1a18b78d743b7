"""Every use of DeepSpeed's internals."""
