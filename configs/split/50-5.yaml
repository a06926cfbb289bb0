# @package _global_
scenario: {base: 50, increment: 5}
