"""What quantizing and converting do differently for diffusers: whole pipelines, and ComfyUI's tensor names."""
