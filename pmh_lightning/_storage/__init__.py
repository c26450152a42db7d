"""Versioned files, atomic writes and every migration. All other code sees today's formats only."""
