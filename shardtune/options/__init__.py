"""What a user can ask for, checked.

Start with `settings.py`. A new option is a field there, a keyword of `api.search` and a flag in
`cli/searching.py`.
"""
