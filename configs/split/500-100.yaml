# @package _global_
scenario: {base: 500, increment: 100}
