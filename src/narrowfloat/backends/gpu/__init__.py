"""The GPU back end. `backend` lists what it implements."""
