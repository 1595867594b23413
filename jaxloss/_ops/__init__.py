"""Row ops with their references, backend selection and autodiff."""
