"""Memory and speed predicted from tensor shapes, and the search for settings that fit."""
