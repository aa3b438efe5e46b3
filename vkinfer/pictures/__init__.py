"""Pictures on the host: decoding their files, and cutting them into the views that a vision tower reads."""
