"""What any job needs: errors, plugins, config parsing, ranks, progress and lazy loading."""
