from django.db import migrations, models


def _tableless(name: str, *permissions: str) -> migrations.CreateModel:
    return migrations.CreateModel(
        name=name,
        fields=[("id", models.TextField(primary_key=True, serialize=False))],
        options={
            "abstract": False,
            "managed": False,
            "base_manager_name": "objects",
            "default_permissions": permissions,
        },
    )


class Migration(migrations.Migration):
    initial = True

    operations = [
        _tableless("Run", "view", "add", "change"),
        _tableless("Flow"),
        _tableless("Schedule"),
        _tableless("Limit"),
    ]
