# @package _global_
scenario: {base: 100, increment: 20}
