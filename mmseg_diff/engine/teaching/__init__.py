"""Labels from a teacher, for pixels that have none and for distillation."""
